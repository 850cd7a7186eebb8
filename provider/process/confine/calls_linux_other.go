//go:build linux && !amd64 && !arm && !arm64

package confine

// The system calls of other architectures have not been reviewed. Enter fails there.

const getgroupsCall = 0

func fcntlCalls() []int { return nil }

func obsoleteCalls() []int { return nil }

func ownAttributeHandlers() map[int]callHandler { return map[int]callHandler{} }
