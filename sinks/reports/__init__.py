"""The reports. Each runs SQL on the views and lays the result out for a reader."""
