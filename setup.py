"""Build settings come from settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

settings = ConfigParser(default_section="unused")  # so that [extras] does not inherit [DEFAULT]
settings.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
package = settings["DEFAULT"]

setup(
    version=package["version"],
    description=package["description"],
    install_requires=package["requirements"].split(),
    extras_require={name: needs.split() for name, needs in settings["extras"].items()},
)
