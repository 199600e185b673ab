"""The stages that use a device. Only their declarations load without JAX."""
