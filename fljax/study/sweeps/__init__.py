"""Many runs, from one call to the finished table."""
