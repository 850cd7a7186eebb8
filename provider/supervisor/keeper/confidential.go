package keeper

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"github.com/vkubelet/vkubelet/provider"
)

// confidentialFile marks a task whose start error the reader must withhold, since
// an older keeper records it as it is.
const confidentialFile = "confidential"

func (d taskDir) markConfidential() error {
	if err := os.Mkdir(string(d), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return os.WriteFile(d.path(confidentialFile), nil, 0o600)
}

// withhold stands in for the reason why a program did not start. It leaves its own results as they are.
func withhold(reason string) string {
	if cause := causeIn(reason); cause != 0 {
		return provider.Withhold(cause).Error()
	}
	return provider.Withhold(errors.New(reason)).Error()
}

// causeIn finds one of exec's errors in the words of the trampoline, crun or runc. Zero is none.
func causeIn(reason string) syscall.Errno {
	reason = strings.ToLower(reason)
	for _, cause := range []syscall.Errno{
		syscall.ENOENT, syscall.EACCES, syscall.EPERM, syscall.ENOEXEC, syscall.ENOTDIR, syscall.EISDIR,
		syscall.ENAMETOOLONG, syscall.E2BIG, syscall.ELOOP, syscall.ETXTBSY, syscall.ENOMEM, syscall.EAGAIN,
	} {
		if strings.Contains(reason, cause.Error()) {
			return cause
		}
	}
	if strings.Contains(reason, "not found") {
		return syscall.ENOENT
	}
	return 0
}

// withholdExecFailure wraps the sink of a container's stderr or terminal. When exec
// fails after `start`, the runtime's complaint is the first thing written there.
func withholdExecFailure(sink func([]byte)) func([]byte) {
	first := true
	return func(data []byte) {
		if first && isExecFailure(data) {
			data = []byte("exec: " + withhold(string(data)) + "\n")
		}
		first = false
		sink(data)
	}
}

func isExecFailure(output []byte) bool {
	const crun, runc = "exec container process", "exec "
	line, _, _ := bytes.Cut(output, []byte("\n"))
	return bytes.Contains(line, []byte(crun)) || bytes.HasPrefix(line, []byte(runc)) && bytes.Contains(output, []byte(": "))
}
