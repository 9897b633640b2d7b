"""Write a Dynamic Resource Allocation driver."""
