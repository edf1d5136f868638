from numba.cuda.cudadrv import driver


def set_memory_manager(kind):
    driver.Context.manager_type = kind
