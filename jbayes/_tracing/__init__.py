"""Reading and reinterpreting jaxprs."""
