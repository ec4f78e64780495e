"""The dashboard, the text report and the HTML file. Nothing here imports a compiler."""
