package static

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
)

// rig is a source on a folder of its own. Names are relative to that folder, and the manifests are in "pods".
type rig struct {
	*testing.T
	root   string
	path   string
	source *Source
	log    bytes.Buffer
}

func newRig(t *testing.T, path string) *rig {
	t.Parallel()
	return &rig{T: t, root: t.TempDir(), path: path}
}

func (r *rig) at(name string) string { return filepath.Join(r.root, name) }

func (r *rig) must(errs ...error) {
	r.Helper()
	if err := errors.Join(errs...); err != nil {
		r.Fatal(err)
	}
}

func (r *rig) write(name, content string) {
	r.Helper()
	r.must(os.MkdirAll(filepath.Dir(r.at(name)), 0o700), os.WriteFile(r.at(name), []byte(content), 0o600))
}

func (r *rig) move(from, to string) {
	r.Helper()
	r.must(os.Rename(r.at(from), r.at(to)))
}

// open starts a source, as an agent's start does.
func (r *rig) open() {
	r.log.Reset()
	r.source = Open(Options{Path: r.at(r.path), NodeName: node, StateDir: r.at("state"), Log: slog.New(slog.NewTextHandler(&r.log, nil))})
}

func (r *rig) scan() (changed bool) {
	r.source.files.scan()
	return r.source.publish(nil)
}

// settle scans for longer than any change needs.
func (r *rig) settle() (changed bool) {
	for range scansToRemove + 1 {
		changed = r.scan() || changed
	}
	return changed
}

// expect takes the pods' images, with spaces between them.
func (r *rig) expect(want string) {
	r.Helper()
	if got := images(r.source.Pods()); got != want {
		r.Fatalf("the pods have %q, want %q; the log:\n%s", got, want, &r.log)
	}
}

func (r *rig) expectLogged(times int, text string) {
	r.Helper()
	if got := strings.Count(r.log.String(), text); got != times {
		r.Errorf("%q was logged %d times, want %d:\n%s", text, got, times, &r.log)
	}
}

// follow runs the source. The function that it returns waits until a change to those images is announced.
func (r *rig) follow(rescanPeriod time.Duration) (await func(want string)) {
	r.source.rescanPeriod = rescanPeriod
	ctx, cancel := context.WithTimeout(r.Context(), time.Minute)
	announced := make(chan string, 100)
	var running sync.WaitGroup
	running.Go(func() { _ = r.source.Run(ctx, func() { announced <- images(r.source.Pods()) }) })
	r.Cleanup(running.Wait)
	r.Cleanup(cancel)
	return func(want string) {
		r.Helper()
		for {
			select {
			case got := <-announced:
				if got == want {
					return
				}
			case <-ctx.Done():
				r.Fatalf("the pods have %q, want %q", images(r.source.Pods()), want)
			}
		}
	}
}

func images(pods []*v1.Pod) string {
	var all []string
	for _, pod := range pods {
		all = append(all, pod.Spec.Containers[0].Image)
	}
	return strings.Join(all, " ")
}

// podWith is the manifest of a pod that is named after its image.
func podWith(image string) string {
	name, _, _ := strings.Cut(image, ":")
	return fmt.Sprintf("apiVersion: v1\nkind: Pod\nmetadata: {name: %s}\nspec:\n  containers:\n  - name: main\n    image: %s\n", name, image)
}

func TestNotificationsFollowAFolder(t *testing.T) {
	r := newRig(t, "etc/pods")
	r.open()
	await := r.follow(time.Hour)
	r.write("etc/pods/etcd.yaml", podWith("etcd:1"))
	await("etcd:1")
	r.write("etc/pods/etcd.yaml", podWith("etcd:2"))
	await("etcd:2")
	r.move("etc/pods/etcd.yaml", "etcd.yaml")
	await("")
	r.move("etcd.yaml", "etc/pods/etcd.yaml")
	await("etcd:2")
	r.must(os.RemoveAll(r.at("etc")))
	await("")
	r.write("etc/pods/web.json", podWith("web:1"))
	await("web:1")
}

func TestNotificationsFollowLinks(t *testing.T) {
	r := newRig(t, "pods")
	r.write("elsewhere/web", podWith("web:1"))
	r.write("second/db.yml", podWith("db:1"))
	r.must(os.Mkdir(r.at("first"), 0o700), os.Symlink("first", r.at("pods")), os.Symlink("second", r.at("next")))
	r.open()
	await := r.follow(time.Hour)
	r.must(os.Symlink("../elsewhere/web", r.at("pods/web.yaml")))
	await("web:1")
	r.write("elsewhere/new", podWith("web:2"))
	r.move("elsewhere/new", "elsewhere/web")
	await("web:2")
	r.move("elsewhere/web", "elsewhere/old")
	await("")
	r.move("next", "pods")
	await("db:1")
}

func TestNotificationsFollowOneFileOfAnyName(t *testing.T) {
	r := newRig(t, "pods/manifest")
	r.write("pods/other.yaml", podWith("other:1"))
	r.open()
	await := r.follow(time.Hour)
	r.write("pods/manifest", podWith("web:1"))
	await("web:1")
	r.write("pods/new", podWith("web:2"))
	r.move("pods/new", "pods/manifest")
	await("web:2")
	r.must(os.Remove(r.at("pods/manifest")))
	await("")
}

func TestChangeWithNoNotificationIsFound(t *testing.T) {
	r := newRig(t, "a/b/pods")
	r.write("a/b/pods/web.yaml", podWith("web:1"))
	r.open()
	await := r.follow(time.Millisecond)
	r.write("a/b/pods/web.yaml", podWith("web:2"))
	await("web:2")
	r.move("a", "moved") // No watch is that far up.
	await("")
}

func TestSavesAndRenamesDisturbNoPod(t *testing.T) {
	r := newRig(t, "pods")
	whole := podWith("web:1") + "    command: [serve]\n"
	r.write("pods/web.yaml", whole)
	r.open()
	before := r.source.Pods()
	for i, step := range []func(){
		func() { r.write("pods/web.yaml", "") },
		func() { r.write("pods/web.yaml", podWith("web:1")) }, // Half the file is a valid pod.
		func() { r.write("pods/web.yaml", whole) },
		func() { r.move("pods/web.yaml", "pods/web.yaml~") },
		func() { r.write("pods/web.yaml", "# The site.\n"+whole) },
		func() {},
		func() { r.move("pods/web.yaml", "site.yaml") },
		func() { r.move("site.yaml", "pods/site.yaml") },
	} {
		if step(); r.scan() {
			t.Fatalf("step %d changed the pods:\n%s", i, &r.log)
		}
	}
	if r.settle() {
		t.Fatalf("the rename changed the pods:\n%s", &r.log)
	}
	r.move("pods/site.yaml", "pods/web.yml")
	if r.settle() {
		t.Fatalf("the rename to the pod's name changed the pods:\n%s", &r.log)
	}
	r.expectLogged(0, "level=ERROR")

	r.write("pods/web.yml", "{")
	r.open()
	if diff := cmp.Diff(before, r.source.Pods()); diff != "" {
		t.Errorf("after a restart: %s", diff)
	}
}

func TestManifestNeedsNoExtension(t *testing.T) {
	r := newRig(t, "pods")
	r.write("pods/etcd", podWith("etcd:1"))
	r.open()
	r.expect("etcd:1")
}

func TestCopiesReplaceNoPod(t *testing.T) {
	r := newRig(t, "pods")
	for _, name := range []string{".etcd.yaml", ".etcd.yaml.swp", "etcd.yaml.swx", "etcd.yaml~", "#etcd.yaml#", "4913", "sedAb12Cd",
		"etcd.yaml.tmp", "etcd.yaml.bak", "etcd.yaml.old", "etcd.yaml.orig", "etcd.yaml.dpkg-new", "etcd.yaml.rpmsave", "backup/etcd.yaml"} {
		r.write("pods/"+name, podWith("etcd:copy"))
	}
	r.open()
	r.settle()
	r.expect("")
	r.expectLogged(1, "etcd.yaml.old")
	r.expectLogged(0, ".swp")

	r.write("pods/store-old.yaml", podWith("etcd:old"))
	r.write("pods/store.yaml", podWith("etcd:1"))
	r.settle()
	r.expect("etcd:1")
	r.write("pods/a.yaml", podWith("etcd:a"))
	r.settle()
	r.expect("etcd:1")
	r.expectLogged(1, r.at("pods/a.yaml")+` error="it is ignored, as the pod default/etcd-edge comes from `+r.at("pods/store.yaml"))
	r.open()
	r.expect("etcd:1")

	r.write("pods/etcd.yaml", podWith("etcd:2"))
	r.settle()
	r.expect("etcd:2")
	r.write("pods/a.yaml", "{")
	r.must(os.Remove(r.at("pods/etcd.yaml")))
	r.settle()
	r.expect("etcd:1")
}

func TestBadFileHarmsNoPod(t *testing.T) {
	r := newRig(t, "pods")
	r.write("pods/db.yaml", podWith("db:1")+"    comand: [typo]\n")
	r.write("pods/web.yaml", podWith("web:1")+"    args: [hunter2]\n")
	r.write("pods/large.yaml", podWith("large:1")+strings.Repeat("\n", maxManifestSize))
	r.must(syscall.Mkfifo(r.at("pods/fifo.yaml"), 0o600), os.Symlink(os.DevNull, r.at("pods/device.yaml")),
		os.Symlink("loop.yaml", r.at("pods/loop.yaml")), os.Symlink("nothing", r.at("pods/broken.yaml")))
	r.open()
	for _, content := range []string{"kind: Pod", "kind: Pod # Another try."} {
		r.write("pods/web.yaml", content)
		r.settle()
	}
	r.expect("db:1 web:1")
	r.expectLogged(2, `stays in force" path=`+r.at("pods/web.yaml"))
	for _, text := range []string{"spec.containers[0].comand: unknown field", "larger than 1 MiB", "fifo.yaml", "device.yaml", "loop.yaml", "broken.yaml"} {
		r.expectLogged(1, text)
	}
	if pods, problems := Check(r.at("pods"), node); images(pods) != "db:1" || len(problems) != 7 ||
		!strings.HasPrefix(problems[6].Error(), r.at("pods/web.yaml")+": it is not a Pod") {
		t.Errorf("Check found %q and %q", images(pods), problems)
	}

	r.open()
	r.expect("db:1 web:1")
	record := r.source.store.folder.Path(r.source.Pods()[1].UID)
	if info, err := os.Stat(record); err != nil || info.Mode() != 0o600 {
		t.Errorf("the record is not private: %v, %v", info, err)
	}
	r.must(os.Remove(r.at("pods/web.yaml")))
	r.settle()
	r.expect("db:1")
	if _, err := os.Stat(record); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the record outlived its pod: %v", err)
	}
}

func TestUnreadableFolderRemovesNoPod(t *testing.T) {
	r := newRig(t, "pods")
	r.write("pods/web.yaml", podWith("web:1"))
	r.open()
	// A loop of links stops root too, which permissions do not.
	r.move("pods", "aside")
	r.must(os.Symlink("pods", r.at("pods")))
	r.settle()
	r.expect("web:1")
	r.expectLogged(1, "level=ERROR")

	r.must(os.Remove(r.at("pods")), os.Symlink("file/pods", r.at("pods")))
	r.write("file", "")
	r.open()
	r.expect("web:1")

	r.must(os.Remove(r.at("pods")))
	r.open()
	r.expect("")
}

func TestHungFileSystemHoldsUpNoPod(t *testing.T) {
	r := newRig(t, "pods")
	r.write("pods/web.yaml", podWith("web:1"))
	r.open()
	r.write("pods/web.yaml", podWith("web:2"))

	answers := make(chan struct{})
	files := newFileSet(r.at("pods"), node)
	files.list = func(path string) (manifests, others []string, err error) {
		<-answers
		return list(path)
	}
	r.source = open(Options{NodeName: node, StateDir: r.at("state"), Log: r.source.log}, files)
	r.expect("web:1")
	r.expectLogged(1, "has not answered")
	await := r.follow(time.Hour)
	close(answers)
	await("web:2")
}

func TestTroubleWithTheRecordsCostsNoGoodFileItsPod(t *testing.T) {
	r := newRig(t, "pods")
	r.write("pods/web.yaml", podWith("web:1"))
	r.write("state/static", "not a folder")
	r.open()
	r.settle()
	r.expect("web:1")
	r.expectLogged(1, "cannot keep")

	r.must(os.Remove(r.at("state/static")))
	r.scan()
	record := r.source.store.folder.Path(r.source.Pods()[0].UID)
	saved, err := os.ReadFile(record)
	r.must(err, os.WriteFile(record, bytes.Replace(saved, []byte("web:1"), []byte("web:7"), 1), 0o600))
	r.open()
	r.expect("web:1")
	r.expectLogged(1, "damaged")

	// The setting is taken away.
	Open(Options{NodeName: node, StateDir: r.at("state"), Log: slog.New(slog.DiscardHandler)})
	if left, err := os.ReadDir(r.at("state/static")); len(left) > 0 {
		t.Errorf("records are left: %v, %v", left, err)
	}
}
