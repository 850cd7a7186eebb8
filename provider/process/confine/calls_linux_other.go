//go:build linux && !amd64 && !arm && !arm64

package confine

// auditArch is zero on architectures whose system calls have not been reviewed. Enter fails there.
const auditArch = 0

const getgroupsCall = 0

func fcntlCalls() []int { return nil }

func obsoleteCalls() []int { return nil }

func ownAttributeHandlers() map[int]callHandler { return map[int]callHandler{} }
