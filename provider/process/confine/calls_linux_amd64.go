package confine

import "golang.org/x/sys/unix"

const getgroupsCall = unix.SYS_GETGROUPS

func fcntlCalls() []int { return []int{unix.SYS_FCNTL} }

// obsoleteCalls change a file's attributes, and today's C libraries use others.
func obsoleteCalls() []int { return []int{unix.SYS_UTIME, unix.SYS_UTIMES, unix.SYS_FUTIMESAT} }

func ownAttributeHandlers() map[int]callHandler {
	return map[int]callHandler{
		unix.SYS_CHMOD:  chmod(byPath(), 1),
		unix.SYS_CHOWN:  chown(byPath(), 1),
		unix.SYS_LCHOWN: chown(byLink(), 1),
		unix.SYS_FCHOWN: chown(byDescriptor(), 1),
	}
}
