"""Dense GEMMs in float16 and bfloat16, with their fused epilogues."""
