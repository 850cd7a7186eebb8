//go:build linux

package csi

import (
	"context"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/container/plugins"
)

func dataFileOf(path string) string { return record{Path: path}.dataFile() }

func (r *rig) stagingPathOf(request Request) string {
	s, err := request.source()
	r.must(err)
	return r.store.stagingPath(s)
}

func TestDeletionWaitsForTheDriverUntilTheOperatorGivesUp(t *testing.T) {
	r := newRig(t)
	path := r.mustMount(claim("a", "h"))
	r.writeData(path, "h")
	r.driver.fail(unpublish, codes.Internal, "stuck")
	r.wantError(r.Unmount(t.Context(), "a"), "stuck")
	r.driver.fail(unpublish, codes.OK, "")
	r.wantError(r.Unmount(t.Context(), "a"), "has left "+path+" mounted")
	r.driver.fail(unpublish, codes.NotFound, "")
	r.wantError(r.Unmount(t.Context(), "a"), "has left "+path+" mounted")
	r.wantCalls(stage, publish, unpublish, unpublish, unpublish)
	r.stopPlug()
	r.wantError(r.Unmount(t.Context(), "a"), "registered CSI drivers; to go on without the driver, delete "+dataFileOf(path))

	// It also works while the agent is stopped.
	r.kill()
	r.must(os.Remove(dataFileOf(path)))
	r.open()
	r.run()
	r.mustUnmount("a")
	wantEqual(t, "in use while staged", r.isInUse("h"), true)
	r.must(os.Remove(dataFileOf(r.stagingPathOf(claim("a", "h")))))
	r.awaitNothingLeft()
}

func TestUnstagingFollowsTheDriversReturnAtOnce(t *testing.T) {
	r := newRig(t, func(timing *timing) { timing.firstRetry, timing.lastRetry = time.Hour, time.Hour })
	r.mustMount(claim("a", "h"))
	r.driver.fail(unstage, codes.Internal, "no")
	r.mustUnmount("a")
	r.eventually("it has been tried", func() bool { return slices.Contains(r.driver.takeCalls(), unstage) })
	r.stopPlug()
	r.driver.setInterceptor(nil)
	r.register()
	r.awaitNothingLeft()
}

func TestFilesAtAMountPointAreNeverRemoved(t *testing.T) {
	r := newRig(t)
	path := r.mustMount(inline("a"))
	r.loseMounts()
	r.must(os.WriteFile(filepath.Join(path, "precious"), nil, 0o600))
	r.driver.fail(unpublish, codes.NotFound, "no such volume")
	r.mustUnmount("a")
	_, err := os.Stat(filepath.Join(path, "precious"))
	r.must(err)
}

func TestNoVolumeIsUnstagedUnderAPodWhoseRecordsAreBothDamaged(t *testing.T) {
	r := newRig(t)
	damage := func(uid types.UID, path string) {
		for _, file := range []string{dataFileOf(path), r.store.path(record{Pod: uid, Path: path}.name())} {
			r.must(os.WriteFile(file, []byte("{"), 0o600))
		}
	}
	staysPath, goesPath := r.mustMount(claim("stays", "h")), r.mustMount(claim("goes", "g"))
	r.writeData(goesPath, "g")
	r.mustMount(claim("sound", "s"))
	damage("stays", staysPath)
	damage("goes", goesPath)
	damage("", r.stagingPathOf(claim("sound", "s")))
	r.restart()
	wantEqual(t, "pods", slices.Sorted(slices.Values(r.Pods())), []types.UID{"goes", "sound", "stays"})
	var v *volume
	r.locked(func() { v = r.volumes[record{Driver: driverName, Handle: "h"}.volume()] })
	r.wantError(r.unstage(v), "a pod whose record is damaged may be using it")

	wantEqual(t, "Resume", r.Resume(claim("stays", "h"), staysPath), false)
	r.mustMount(claim("stays", "h"))
	// The node unmounts what it cannot ask a driver about.
	r.driver.locked(func() { delete(r.driver.mounts, goesPath) })
	r.mustUnmount("goes")
	r.mustUnmount("sound")
	r.eventually("only the volume that is used is left", func() bool { return len(r.Storage().InUse) == 1 })
	wantEqual(t, "mounts", slices.Collect(maps.Values(r.driver.mounted())), []string{"h", "h"})
	r.mustUnmount("stays")
	r.awaitNothingLeft()
}

func TestAKubeletsVolumesAreLeftAlone(t *testing.T) {
	r := newRig(t)
	file := r.kubeletDir("pods/k", targetFolder, "pv", dataName)
	r.must(os.MkdirAll(filepath.Dir(file), 0o750))
	r.must(os.WriteFile(file, []byte(`{"driverName":"d","volumeHandle":"h","nodeName":"node"}`), 0o600))
	r.restart()
	wantEqual(t, "pods", len(r.Pods()), 0)
	wantEqual(t, "the state of a node with no volumes", len(r.files(r.root+"/state")), 0)

	// Something else takes the folder, and with it the mounts.
	path := r.mustMount(claim("a", "h"))
	r.writeData(path, "h")
	r.kill()
	defer plugins.Open(r.kubeletDir(), slog.New(slog.DiscardHandler)).Close()
	r.open()
	wantEqual(t, "in use", r.isInUse("h"), true)
	r.wantMountError(inline("b"), "another agent has it")
	r.abandon(errAbandoned)
	r.mustUnmount("a")
	r.run()
	r.stopAgent()
	r.must(r.Reset())
	for _, mounted := range []string{path, r.stagingPathOf(claim("a", "h"))} {
		_, err := os.Stat(filepath.Join(mounted, "precious"))
		r.must(err)
	}
}

func TestShutdownUnstagesClaimsAndKeepsInlineVolumes(t *testing.T) {
	r := newRig(t)
	path, inlinePath := r.mustMount(claim("a", "h")), r.mustMount(inline("a"))
	r.must(r.Suspend(t.Context(), "a"))
	wantEqual(t, "mounts", slices.Collect(maps.Keys(r.driver.mounted())), []string{inlinePath})
	wantEqual(t, "Resume", []bool{r.Resume(claim("a", "h"), path), r.Resume(inline("a"), inlinePath)}, []bool{false, true})
	r.eventually("the volume may be detached", func() bool { return !r.isInUse("h") })
}

func TestResetKeepsTheDriversWhilePodsStop(t *testing.T) {
	r := newRig(t, func(timing *timing) { timing.resetRegister, timing.resetStall = 0, 0 })
	r.mustMount(claim("a", "h"))
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	r.Drain(ctx)
	if ctx.Err() == nil {
		t.Error("it gave up on a driver that had yet to be asked")
	}
	r.mustUnmount("a")
}

func TestResetEndsWhateverTheDriverDoes(t *testing.T) {
	for name, breakDriver := range map[string]func(*rig){
		"works": func(*rig) {},
		"gone":  func(r *rig) { r.stopPlug() },
		"hangs": func(r *rig) { r.driver.hold(unpublish) },
		"fails": func(r *rig) { r.driver.fail(unstage, codes.Internal, "no") },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, func(timing *timing) {
				if timing.resetRegister = 0; name == "hangs" || name == "fails" {
					timing.resetStall = 0
				}
			})
			r.writeData(r.mustMount(claim("a", "h")), "h")
			breakDriver(r)
			first := make(chan error)
			go func() { first <- r.Unmount(t.Context(), "a") }()
			r.Drain(t.Context())
			<-first
			r.mustUnmount("a")
			r.stopAgent()
			r.must(r.Reset())
			wantEqual(t, "left", r.files(r.kubeletDir("pods"), r.kubeletDir("plugins"), string(r.store.mounts)), nil)
			if name == "works" {
				r.wantCalls(stage, publish, unpublish, unstage)
			}
		})
	}
}
