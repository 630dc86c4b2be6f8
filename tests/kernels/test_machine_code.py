"""The search for races that every kernel compiled offline must pass."""

import pytest

from tests.kernels.machine_code import wgmma_races

LOOP = """
.L_x_1:
        /*0010*/                   LDS.64 R87, [R4] ;
        /*0020*/                   HGMMA.64x128x16.F32 R24, R96, gdesc[UR4], R24, gsb0 ;
        /*0030*/                   HGMMA.64x128x16.F32 R24, R88, gdesc[UR4], R24, gsb0 ;
        /*0040*/                   WARPGROUP.DEPBAR.LE gsb0, {in_flight} ;
        /*0050*/                   IMAD R97, R14, 0x400, R21 ;
        /*0060*/               @P5 BRA `(.L_x_1) ;
"""


@pytest.mark.parametrize(("in_flight", "writers"), [(0, set()), (1, {"LDS.64"}), (2, {"LDS.64", "IMAD"})])
def test_a_write_to_the_operand_of_a_wgmma_in_flight_is_found_also_in_the_next_turn(in_flight, writers):
    assert {race.split()[0] for race in wgmma_races(LOOP.format(in_flight=hex(in_flight)))} == writers
