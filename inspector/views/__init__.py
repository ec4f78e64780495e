"""The dashboard, the text report and the HTML file. Nothing here imports a compiler."""

import sys

# Colab draws widgets other than ipywidgets' own only in outputs that begin after this call.
if _colab := sys.modules.get("google.colab.output"):
    _colab.enable_custom_widget_manager()
