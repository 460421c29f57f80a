"""Makes the approximate search take inputs of a test's size."""

from shardmill.knn import approximate, cells, graph, probing


def shrink_cells(patch, cell_rows=24, probes=4):
    patch.setattr(graph, "FEWEST_ROWS_FOR_CELLS", 1)
    patch.setattr(approximate, "CELL_ROWS", cell_rows)
    patch.setattr(approximate, "FEWEST_PROBES", probes)
    patch.setattr(approximate, "SAMPLE_ROWS", 300)
    patch.setattr(probing, "CROWDED", 8 * cell_rows)
    patch.setattr(cells, "FEW_CENTRES", 100)
    patch.setattr(cells, "GROUP_ROWS", 16)
