"""The FX tracer, the specialization cache, functionalization, and checking against eager."""
