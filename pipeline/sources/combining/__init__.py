"""These sources read several pipelines as one. Each of those pipelines is called a branch."""
