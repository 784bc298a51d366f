"""The one branch between ArviZ 0.x and 1.x."""

from typing import Any


def to_arviz(groups: dict[str, Any], attrs: dict[str, Any] | None = None) -> Any:
    """Join xarray datasets into ``InferenceData`` on ArviZ 0.x, or a ``DataTree`` on 1.x."""
    import arviz as az
    import xarray as xr

    attrs = {"inference_library": "numpyro_gvi", **(attrs or {})}
    tree = xr.DataTree.from_dict({name: group.assign_attrs(attrs) for name, group in groups.items()})
    data = az.from_datatree(tree) if hasattr(az, "from_datatree") else tree
    data.attrs = attrs
    return data
