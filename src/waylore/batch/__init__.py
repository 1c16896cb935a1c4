"""Runs a callable on partitions of trips: in memory, with a journal for resuming, or on Dask."""
