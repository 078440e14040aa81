"""Machine code for large data. Import its modules only once compiling is known to pay."""
