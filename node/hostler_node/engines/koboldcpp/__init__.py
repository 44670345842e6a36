"""KoboldCpp."""

from hostler_node.engines.koboldcpp.backend import KoboldCpp

ENGINE = KoboldCpp
