package spool

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T) Dir {
	t.Helper()
	d, err := Open(t.TempDir(), "cluster", "node")
	must(t, err)
	return d
}

func names(t *testing.T, folder string) (found []string) {
	t.Helper()
	entries, err := os.ReadDir(folder)
	must(t, err)
	for _, entry := range entries {
		found = append(found, entry.Name())
	}
	return found
}

func TestEachNodeHasAPrivateFolder(t *testing.T) {
	shared := t.TempDir()
	must(t, os.Chmod(shared, 0o777|fs.ModeSticky|fs.ModeSetgid))
	defer syscall.Umask(syscall.Umask(0))
	for _, node := range [][2]string{{"a", "node"}, {"b", "node"}, {"a", strings.Repeat("n", 253)}, {"a", strings.Repeat("n", 252)}, {"a", "node"}} {
		d, err := Open(shared, node[0], node[1])
		must(t, err)
		must(t, d.Job("uid").WriteManifest(filled[Manifest]()))
		must(t, filepath.Walk(string(d), func(path string, info fs.FileInfo, err error) error {
			if err == nil && info.Mode()&0o077 != 0 {
				t.Errorf("%s has the mode %v", path, info.Mode())
			}
			return err
		}))
		must(t, os.Chmod(string(d), 0o775)) // The last Open must undo this.
	}
	if found := names(t, shared); len(found) != 4 {
		t.Errorf("four Nodes have the folders %q", found)
	}
}

func TestFolderThatOthersCouldReplaceIsRefused(t *testing.T) {
	const stranger = 61002
	// Below a folder that others cannot enter, anything is safe.
	top, err := os.MkdirTemp("/tmp", "spool")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(top)) })
	parent := filepath.Join(top, "parent")
	shared := filepath.Join(parent, "shared")
	must(t, errors.Join(os.Mkdir(parent, 0o755), os.Chmod(parent, 0o777)))
	d, err := Open(shared, "cluster", "node")
	must(t, err)

	refused := func(path, want string) {
		t.Helper()
		if _, err := Open(path, "cluster", "node"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	must(t, os.Chmod(top, 0o755))
	refused(shared, "other users can write to ")
	alias := filepath.Join(t.TempDir(), "alias")
	must(t, os.Symlink(shared, alias))
	refused(alias, "other users can write to ")

	must(t, os.Chmod(parent, 0o755))
	must(t, errors.Join(os.RemoveAll(string(d)), os.Symlink(t.TempDir(), string(d))))
	refused(shared, "is not a folder")
	must(t, errors.Join(os.Remove(string(d)), os.Mkdir(string(d), 0o700)))
	if os.Chown(string(d), stranger, stranger) != nil {
		return // Only root can give a folder away.
	}
	refused(shared, string(d)+" belongs to user 61002")
	must(t, errors.Join(os.Chown(parent, 0, stranger), os.Chmod(parent, 0o775)))
	refused(shared, "other users can write to ")
	must(t, errors.Join(os.Chown(parent, stranger, stranger), os.Chmod(parent, 0o755)))
	refused(shared, "belongs to user 61002, who could replace")
}

func TestOneJobClaimsAPodAndNoneAfterItsRemoval(t *testing.T) {
	d := open(t)
	job := d.Job("uid")
	must(t, job.WriteManifest(filled[Manifest]()))
	if holder, err := job.Claimant(); holder != "" || err != nil {
		t.Errorf("before any claim: %q, %v", holder, err)
	}
	holders := make([]string, 8)
	var jobs sync.WaitGroup
	for i := range holders {
		jobs.Go(func() { holders[i], _ = job.Claim(strconv.Itoa(i)) })
	}
	jobs.Wait()
	// The second claim is what a request that NFS repeated looks like.
	again, err := job.Claim(holders[0])
	must(t, err)
	if again == "" || len(slices.Compact(append(holders, again))) != 1 {
		t.Errorf("the holders are %q, and then %q", holders, again)
	}

	must(t, os.MkdirAll(filepath.Join(job.Logs(), "main"), 0o700))
	must(t, errors.Join(os.WriteFile(job.Output(), nil, 0o600), os.Mkdir(filepath.Join(d.path(trashFolder), "earlier"), 0o700)))
	if d.Job("").Remove() == nil {
		t.Error("the folder of all jobs was taken for one job's")
	}
	if uids, err := d.Jobs(); err != nil || !slices.Equal(uids, []types.UID{"uid"}) {
		t.Errorf("the jobs are %q, %v", uids, err)
	}
	must(t, job.Remove())
	must(t, job.Remove())
	_, claimErr := job.Claim("9")
	_, readErr := job.ReadManifest()
	for _, err := range []error{claimErr, readErr, job.WriteReport(&Report{})} {
		if !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("after the removal: %v", err)
		}
	}
	if left := slices.Concat(names(t, d.path(jobsFolder)), names(t, d.path(outputFolder)), names(t, d.path(trashFolder))); len(left) > 0 {
		t.Errorf("%q are left", left)
	}
}

func TestFailedWriteKeepsTheFileAndDamageIsNamed(t *testing.T) {
	job := open(t).Job("uid")
	must(t, job.WriteManifest(filled[Manifest]()))
	must(t, job.WriteReport(&Report{Revision: 1}))

	// A limit on the size of files fails a write halfway, as a full quota does.
	var usual syscall.Rlimit
	must(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &usual))
	must(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 1 << 20, Max: usual.Max}))
	cutShort := job.WriteReport(&Report{Revision: 2, Message: strings.Repeat("x", 2<<20)})
	must(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &usual))
	tooLarge := job.WriteReport(&Report{Revision: 3, Message: strings.Repeat("x", MaxReportSize)})
	report, err := job.ReadReport()
	must(t, err)
	if files := names(t, string(job)); cutShort == nil || tooLarge == nil || report.Revision != 1 || len(files) != 2 {
		t.Errorf("the writes gave %v and %v, and left revision %d and the files %q", cutShort, tooLarge, report.Revision, files)
	}

	for _, content := range []string{"", "null", `{"version":1}`, `{"revision":1,`, `{"revision":1}` + strings.Repeat(" ", MaxReportSize)} {
		must(t, os.WriteFile(job.path(reportFile), []byte(content), 0o600))
		if _, err := job.ReadReport(); !errors.Is(err, ErrDamaged) {
			t.Errorf("reading %.20q: %v", content, err)
		}
	}
	must(t, os.WriteFile(job.path(reportFile), []byte(`{"version":99,"revision":4,"later":true}`), 0o600))
	if report, err := job.ReadReport(); err != nil || report.Revision != 4 {
		t.Errorf("reading a later version: %v, %v", report, err)
	}
}

func TestStaleReadIsRepeatedButNotForEver(t *testing.T) {
	for stale, want := range map[int]error{2: nil, 100: syscall.ESTALE} {
		_, err := retryStale(func() (int, error) {
			if stale--; stale >= 0 {
				return 0, &fs.PathError{Err: syscall.ESTALE}
			}
			return 0, nil
		})
		if !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}

func TestBinaryIsCopiedOnceMendedAndPruned(t *testing.T) {
	d := open(t)
	install := func() (string, fs.FileInfo) {
		path, err := d.InstallBinary()
		must(t, err)
		info, err := os.Stat(path)
		must(t, err)
		return path, info
	}
	path, first := install()
	if _, second := install(); !os.SameFile(first, second) {
		t.Error("the program was copied again")
	}
	must(t, errors.Join(os.Truncate(path, 1), os.Remove(filepath.Join(d.path(binFolder), sourceFile))))
	again, info := install()
	self, selfErr := os.ReadFile(os.Args[0])
	copied, err := os.ReadFile(path)
	must(t, errors.Join(selfErr, err))
	if again != path || info.Mode() != 0o700 || !bytes.Equal(self, copied) {
		t.Errorf("the copy %s was mended as %s, with the mode %v and %d of %d bytes", path, again, info.Mode(), len(copied), len(self))
	}

	for name, age := range map[string]time.Duration{"vkubelet-old": 0, ".vkubelet-abandoned": 2 * abandonedAfter, ".vkubelet-under-way": 0} {
		other := filepath.Join(d.path(binFolder), name)
		must(t, errors.Join(os.WriteFile(other, nil, 0o700), os.Chtimes(other, time.Time{}, time.Now().Add(-age))))
	}
	must(t, d.PruneBinaries(path))
	if left := names(t, d.path(binFolder)); !slices.Equal(left, []string{".vkubelet-under-way", sourceFile, filepath.Base(path)}) {
		t.Errorf("%q are left", left)
	}
}
