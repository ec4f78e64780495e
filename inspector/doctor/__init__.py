"""`inspector doctor`: what works on this machine. Only its worker process imports a compiler."""
