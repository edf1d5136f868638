from rmm import mr as mr
