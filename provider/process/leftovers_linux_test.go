package process_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
)

func TestPodOfARootAgentLeavesNothingInTheHostsMemory(t *testing.T) {
	t.Parallel()
	needRoot(t)
	outside := hostFolder(t)
	check(t, os.Chmod(outside, 0o777))
	pod := agentAllowing(t).Start(shellPod("litter", `set -e
		{ ipcmk --shmem 4096; ipcmk --semaphore 1; ipcmk --queue; } >/dev/null
		dir=$(mktemp -d -p /dev/shm); mkdir $dir/inner; ln -s `+outside+` $dir/inner/link; touch $dir/inner/link/kept
		echo $(id -u) $(mktemp -d -p /dev/shm) $dir $(mktemp -p /dev/shm) $(mktemp -p /tmp) made; exec sleep 600`))
	pod.AwaitReady()
	pod.AwaitLog("main", "made")
	text, err := pod.Logs("main", provider.LogOptions{})
	check(t, err)
	words := strings.Fields(text)
	uid, shared, own, result := words[0], words[1], words[2:4], words[4]
	t.Cleanup(func() { check(t, errors.Join(os.RemoveAll(shared), os.Remove(result))) })
	check(t, os.WriteFile(filepath.Join(shared, "others"), nil, 0o600))
	pod.Stop(0)
	pod.AwaitFinished()
	pod.Remove()

	for _, path := range own {
		if _, err := os.Lstat(path); err == nil {
			t.Errorf("%s is left", path)
		}
	}
	for _, path := range []string{filepath.Join(shared, "others"), filepath.Join(outside, "kept"), result} {
		_, err := os.Lstat(path)
		check(t, err)
	}
	for _, kind := range []string{"shm", "sem", "msg"} {
		if table, _ := os.ReadFile("/proc/sysvipc/" + kind); slices.Contains(strings.Fields(string(table)), uid) {
			t.Errorf("an object is left:\n%s", table)
		}
	}
}
