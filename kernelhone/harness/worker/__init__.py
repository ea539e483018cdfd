"""The throwaway process that runs a candidate. It never sees an expected value."""
