"""Drivers, by their habits and those of their receivers.

A trip shows traits: its hour, its haunts, its roads, the rhythm of its fixes. Each kind is counted
for each driver, and validation trips decide how far each kind is to be believed.
"""

from waylore.engines.classic.driver.model import DriverModel

MODEL = DriverModel
