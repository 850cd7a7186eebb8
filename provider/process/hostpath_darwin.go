package process

import "os"

const searchOnly = os.O_RDONLY

func shareByDefault(*os.File) error { return nil }
