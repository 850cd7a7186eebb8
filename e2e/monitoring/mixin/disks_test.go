package mixin

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// mount returns a new folder. The mount ends with the machine.
func mount(t *testing.T, args ...string) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "mount")
	expect.NoError(t, err)
	harness.Succeed(t, exec.Command("mount", append(args, dir)...))
	return dir
}

// mountDisk returns the root of a loop device whose I/O the kernel counts for each cgroup.
func mountDisk(t *testing.T) string {
	t.Helper()
	image, err := os.CreateTemp("", "disk")
	expect.NoError(t, err)
	expect.NoError(t, image.Close())
	harness.Succeed(t, exec.Command("mkfs.ext4", "-q", "-b", "4096", image.Name(), "128M"))
	dir := mount(t, "-o", "loop", image.Name())

	// Under cgroup v1, recent kernels count only for a device that has a limit. This one is
	// out of reach, and is set in the machine's own group.
	const limits = "/sys/fs/cgroup/blkio/blkio.throttle.read_bps_device"
	if _, err := os.Stat(limits); !errors.Is(err, fs.ErrNotExist) {
		device := strings.TrimSpace(harness.Succeed(t, exec.Command("mountpoint", "--fs-devno", dir)))
		expect.NoError(t, os.WriteFile(limits, []byte(device+" 1000000000000"), 0))
	}
	return dir
}
