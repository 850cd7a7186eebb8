package hostpath

import "os"

const searchOnly = os.O_RDONLY
