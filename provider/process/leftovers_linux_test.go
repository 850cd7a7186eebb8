package process_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
)

func TestPodOfARootAgentLeavesNothingOnTheHost(t *testing.T) {
	t.Parallel()
	needRoot(t)
	outside := hostFolder(t)
	check(t, os.Chmod(outside, 0o777))
	pod := agentAllowing(t).Start(shellPod("litter", `set -e
		{ ipcmk --shmem 4096; ipcmk --semaphore 1; ipcmk --queue; } >/dev/null
		dir=$(mktemp -d -p /tmp); mkdir $dir/inner; ln -s `+outside+` $dir/inner/link; touch $dir/inner/link/kept
		echo $(id -u) $(mktemp -d -p /tmp) $dir $(mktemp -p /var/tmp) $(mktemp -p /dev/shm) made; exec sleep 600`))
	pod.AwaitReady()
	pod.AwaitLog("main", "made")
	text, err := pod.Logs("main", provider.LogOptions{})
	check(t, err)
	words := strings.Fields(text)
	uid, shared, own := words[0], words[1], words[2:5]
	t.Cleanup(func() { check(t, os.RemoveAll(shared)) })
	check(t, os.WriteFile(filepath.Join(shared, "others"), nil, 0o600))
	pod.Stop(0)
	pod.AwaitFinished()
	pod.Remove()

	for _, path := range own {
		if _, err := os.Lstat(path); err == nil {
			t.Errorf("%s is left", path)
		}
	}
	for _, path := range []string{filepath.Join(shared, "others"), filepath.Join(outside, "kept")} {
		_, err := os.Lstat(path)
		check(t, err)
	}
	for _, kind := range []string{"shm", "sem", "msg"} {
		if table, _ := os.ReadFile("/proc/sysvipc/" + kind); slices.Contains(strings.Fields(string(table)), uid) {
			t.Errorf("an object is left:\n%s", table)
		}
	}
}
