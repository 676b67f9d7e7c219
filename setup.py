"""Maps each source folder to `featpack.<folder>`; the rest of the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# Top-level packages with these names would collide with users' own modules.
FOLDERS = ["pipeline", "transforms", "reader", "storage", "quantization"]

setup(
    package_dir={f"featpack.{folder}": folder for folder in FOLDERS},
    packages=[
        f"featpack.{package}" for package in find_packages(include=[*FOLDERS, *(f"{folder}.*" for folder in FOLDERS)])
    ],
    package_data={"": ["py.typed", "*.jinja", "*.css", "*.js"]},
)
