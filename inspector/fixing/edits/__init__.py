"""The edits that `fix` can make. A file in this folder is loaded without being named anywhere."""
