"""The one way onto the disk: a change is prepared, judged, recorded and then landed."""
