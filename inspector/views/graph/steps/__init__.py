"""The compiler's steps, one at a time: what each changed, in pictures and in words."""
