package userns

import (
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// outcome is the pool, or the error.
func outcome(pool Pool, err error) string {
	if err != nil {
		return err.Error()
	}
	return pool.String()
}

func TestPoolSetting(t *testing.T) {
	for text, want := range map[string]string{
		"65536-131071":          "65536-131071",
		"65536-4294967295":      "65536-4294901759",
		"4294901760-4294967295": "room for no pod",
		"0-131071":              "the host's own IDs",
		"100000-165535":         "multiples of 65536",
		"65536-131072":          "multiples of 65536",
		"131072-65535":          "ends before it starts",
		"65536":                 "not a range",
		"65536-4294967296":      "not a range",
	} {
		var pool Pool
		err := pool.UnmarshalText([]byte(text))
		if got := outcome(pool, err); !strings.Contains(got, want) {
			t.Errorf("%s gives %q, want %q", text, got, want)
		}
	}
}

func TestDefaultPoolSparesTheIDsOfOthers(t *testing.T) {
	etc := t.TempDir()
	must(t, os.WriteFile(etc+"/subuid", []byte("ann:100000:65536\n# a note\n"), 0o600))
	must(t, os.WriteFile(etc+"/subgid", []byte("root:262144:1899692032\n"), 0o600))
	n := newNode(t, 0)
	var err error
	n.pool, err = defaultPool(etc)
	if got := outcome(n.pool, err); got != "65536-1899954175" {
		t.Errorf("the default pool is %s, which must end before the process provider's 1900000000", got)
	}
	n.gets("pod", 3*Size)
	n.isFull()
}

func TestPoolOfTheKubeletUser(t *testing.T) {
	owner := &user.User{Username: "kubelet", Uid: "998"}
	t.Setenv("PATH", t.TempDir())
	for _, c := range []struct{ uids, gids, want string }{
		{"ann:100000:65536\nkubelet:196608:131072\n", "998:196608:131072", "196608-327679"},
		{"ann:100000:65536\n", "", "65536-1899954175"},
		{"kubelet:196608:131072", "kubelet:196608:65536", "differ"},
		{"kubelet:65536:65536\nkubelet:196608:65536", "kubelet:65536:65536\nkubelet:196608:65536", "more than one"},
		{"kubelet:100000:65536", "kubelet:100000:65536", "multiples"},
		{"kubelet:many:65536", "kubelet:many:65536", `"many"`},
	} {
		etc := t.TempDir()
		must(t, os.WriteFile(etc+"/subuid", []byte(c.uids), 0o600))
		must(t, os.WriteFile(etc+"/subgid", []byte(c.gids), 0o600))
		if got := outcome(subordinatePool(t.Context(), owner, etc)); !strings.Contains(got, c.want) {
			t.Errorf("%q and %q give %q, want %q", c.uids, c.gids, got, c.want)
		}
	}
	for script, want := range map[string]string{"echo 0: kubelet 131072 65536": "131072-196607", "exit 1": "getsubids kubelet", "echo what": "what"} {
		must(t, os.WriteFile(os.Getenv("PATH")+"/getsubids", []byte("#!/bin/sh\n"+script), 0o700))
		if got := outcome(subordinatePool(t.Context(), owner, t.TempDir())); !strings.Contains(got, want) {
			t.Errorf("a getsubids that does %q gives %q, want %q", script, got, want)
		}
	}
}

// node has a folder for each pod, and says which of them have their namespaces.
type node struct {
	t     *testing.T
	dir   string
	pool  Pool
	inUse map[types.UID]Range
}

func newNode(t *testing.T, ranges uint32) *node {
	return &node{t: t, dir: t.TempDir(), pool: Pool{first: Size, ranges: ranges}, inUse: map[types.UID]Range{}}
}

func (n *node) agent() *Allocator {
	return &Allocator{Dir: n.dir, Pool: n.pool, InUse: func(uid types.UID) (Range, error) { return n.inUse[uid], nil }}
}

// assign asks a new agent each time.
func (n *node) assign(uid types.UID) (Range, error) {
	must(n.t, os.MkdirAll(filepath.Join(n.dir, string(uid)), 0o700))
	return n.agent().Assign(n.t.Context(), uid)
}

func (n *node) gets(uid types.UID, want Range) {
	n.t.Helper()
	if got, err := n.assign(uid); got != want || err != nil {
		n.t.Fatalf("%s got %d, %v; want %d", uid, got, err, want)
	}
}

func (n *node) isFull() {
	n.t.Helper()
	if got, err := n.assign("late"); err == nil || !strings.Contains(err.Error(), n.pool.String()) {
		n.t.Fatalf("a full pool gave %d, %v", got, err)
	}
}

func TestPodsThatStartAtOnceShareNoRange(t *testing.T) {
	const pods = 8
	n := newNode(t, pods)
	agent, got := n.agent(), make([]Range, pods)
	var all sync.WaitGroup
	for i := range got {
		must(t, os.Mkdir(filepath.Join(n.dir, strconv.Itoa(i)), 0o700))
		all.Go(func() {
			var err error
			if got[i], err = agent.Assign(t.Context(), types.UID(strconv.Itoa(i))); err != nil || !n.pool.has(got[i]) {
				t.Errorf("pod %d got %d, %v", i, got[i], err)
			}
		})
	}
	all.Wait()
	if sets.New(got...).Len() != pods {
		t.Fatalf("some pods share a range: %v", got)
	}
	n.isFull()
	n.gets("3", got[3])
	must(t, os.RemoveAll(filepath.Join(n.dir, "5")))
	n.gets("late", got[5])
}

func TestANamespaceOutranksItsDamagedRecord(t *testing.T) {
	for _, damage := range []func(string) error{
		func(string) error { return nil },
		func(path string) error { return os.WriteFile(path, []byte("garbage"), 0o600) },
		func(path string) error { return os.Symlink("0", path) },
		func(path string) error { return os.Symlink("131072", path) },
	} {
		n := newNode(t, 1)
		n.gets("pod", Size)
		n.inUse["pod"] = Size
		record := filepath.Join(n.dir, "pod", recordName)
		must(t, os.Remove(record))
		must(t, damage(record))
		n.isFull()
		n.gets("pod", Size)
		delete(n.inUse, "pod")
		n.isFull()
	}
}

func TestAPodFollowsAMovedPoolOnceItsNamespaceIsGone(t *testing.T) {
	n := newNode(t, 1)
	n.gets("pod", Size)
	n.inUse["pod"] = Size
	n.pool.first = 5 * Size
	n.gets("pod", Size)
	delete(n.inUse, "pod")
	n.gets("pod", 5*Size)
}
