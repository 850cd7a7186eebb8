package process

import (
	"log/slog"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
)

func TestOnlyATmpfsThatOthersCannotTamperWithIsUsed(t *testing.T) {
	for options, want := range map[string]bool{"mode=1777": true, "mode=755": true, "mode=777": false, "mode=1777,uid=64001": false} {
		t.Run(options, func(t *testing.T) {
			if got := isSafeTmpfs(mountTmpfs(t, 0, options)); got != want {
				t.Errorf("got %t", got)
			}
		})
	}
	if isSafeTmpfs("/proc") {
		t.Error("/proc was taken for a tmpfs")
	}
}

func TestExecutableSecretIsRefusedWhereItCouldNotRun(t *testing.T) {
	script := []v1.KeyToPath{{Key: "run", Path: "run", Mode: new(int32(0o500))}}
	configMap := v1.VolumeProjection{ConfigMap: &v1.ConfigMapProjection{Items: script}}
	for _, flags := range []uintptr{0, unix.MS_NOEXEC} {
		state, place := t.TempDir(), mountTmpfs(t, flags, "")
		r := &hostRuntime{layout: layout{state, openMemoryFolder(state, func() []string { return []string{place} }, slog.Default())}}
		for name, c := range map[string]struct {
			source     v1.VolumeSource
			needsTmpfs bool
		}{
			"a plain Secret":  {v1.VolumeSource{Secret: &v1.SecretVolumeSource{DefaultMode: new(int32(0o644))}}, false},
			"a default mode":  {v1.VolumeSource{Secret: &v1.SecretVolumeSource{DefaultMode: new(int32(0o755))}}, true},
			"an item's mode":  {v1.VolumeSource{Secret: &v1.SecretVolumeSource{Items: script}}, true},
			"a ConfigMap":     {v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{Items: script}}, false},
			"a projected one": {v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{configMap}}}, false},
			"beside a token":  {v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{configMap, {ServiceAccountToken: &v1.ServiceAccountTokenProjection{}}}}}, true},
		} {
			err := r.Check(&v1.Pod{Spec: v1.PodSpec{Volumes: []v1.Volume{{Name: "v", VolumeSource: c.source}}}})
			if refused := err != nil && strings.Contains(err.Error(), "noexec"); refused != (c.needsTmpfs && flags != 0) {
				t.Errorf("%s, with the flags %d: %v", name, flags, err)
			}
		}
	}
}

// mountTmpfs gives the test's thread a mount namespace of its own, and ends the thread with the test.
func mountTmpfs(t *testing.T, flags uintptr, options string) string {
	t.Helper()
	dir := t.TempDir()
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		t.Skip("cannot have a mount namespace:", err)
	}
	must(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	must(t, unix.Mount("tmpfs", dir, "tmpfs", flags, options))
	t.Cleanup(func() { must(t, unix.Unmount(dir, 0)) })
	return dir
}
