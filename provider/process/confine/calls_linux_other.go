//go:build linux && !amd64 && !arm && !arm64

package confine

// auditArch is zero where the system calls have not been gone through, so that nothing is confined there.
const auditArch = 0

const getgroupsCall = 0

func fcntlCalls() []int { return nil }

func obsoleteCalls() []int { return nil }

func ownAttributeHandlers() map[int]callHandler { return map[int]callHandler{} }
