package confine

import "golang.org/x/sys/unix"

const getgroupsCall = unix.SYS_GETGROUPS

func fcntlCalls() []int { return []int{unix.SYS_FCNTL} }

func obsoleteCalls() []int { return nil }

func ownAttributeHandlers() map[int]callHandler {
	return map[int]callHandler{unix.SYS_FCHOWN: chown(byDescriptor(), 1)}
}
