"""Sources that read several pipelines as one."""
