"""Dense GEMMs in float16, bfloat16 and float32, with their fused epilogues."""
