//go:build linux

package container

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAnEnvFileIsAPlainFileInsideItsVolume(t *testing.T) {
	dir := t.TempDir()
	root := dir + "/volume"
	put(t, dir+"/outside", "the host's")
	put(t, root+"/in/plain", "the pod's")
	put(t, root+"/endless", "")
	must(t, os.Truncate(root+"/endless", 1<<40))
	must(t, unix.Mkfifo(root+"/fifo", 0o600))
	for link, target := range map[string]string{"relative": "in/plain", "absolute": "/in/plain", "up": "../outside", "host": dir + "/outside", "loop": "loop"} {
		must(t, os.Symlink(target, root+"/"+link))
	}
	for path, want := range map[string]string{
		"/in/plain": "the pod's", "relative": "the pod's", "absolute": "the pod's", "up": "no such file", "host": "no such file",
		"loop": "too many levels", "fifo": "not a regular file", "in": "not a regular file",
	} {
		if data, err := readEnvFileIn(root, path); !strings.Contains(fmt.Sprint(string(data), err), want) {
			t.Errorf("%s: got %q and %v, want %q", path, data, err, want)
		}
	}
	if data, err := readEnvFileIn(root, "endless"); len(data) > 2<<20 || err != nil {
		t.Errorf("read %d bytes of an endless file: %v", len(data), err)
	}
}
