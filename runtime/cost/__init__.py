"""The cost model: counts from instructions, time from counts, and the report that adds them up."""
