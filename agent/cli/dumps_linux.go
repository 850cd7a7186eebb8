package cli

import (
	"os"

	"golang.org/x/sys/unix"
)

// forbidCoreDumps keeps Secrets out of a core dump, which a core handler takes whatever the limit.
func forbidCoreDumps() error {
	return os.NewSyscallError("forbid core dumps", unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
}
