package spool

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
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

func TestNothingIsUsedThatWasPutInPlaceOfTheNodesFolder(t *testing.T) {
	const colleague = 61002
	project := t.TempDir()
	must(t, os.Chmod(project, 0o770|fs.ModeSetgid))
	_ = os.Chown(project, colleague, colleague) // Only root can give a folder away.
	d, err := Open(filepath.Join(project, "shared"), "cluster", "node")
	must(t, err)
	job := d.Job("uid")
	must(t, errors.Join(job.WriteManifest(filled[Manifest]()), job.WriteReport(&Report{}), d.WriteAgent(nil)))

	refused := func(want string) {
		t.Helper()
		_, manifestErr := job.ReadManifest()
		_, reportErr := job.ReadReport()
		_, claimErr := job.Claim("1")
		_, agentErr := d.ReadAgent()
		_, jobsErr := d.Jobs()
		_, installErr := d.InstallBinary()
		for i, err := range []error{
			manifestErr, reportErr, claimErr, agentErr, jobsErr, installErr, d.PruneBinaries(), d.WriteAgent(nil),
			job.WriteManifest(filled[Manifest]()), job.WriteReport(&Report{}), job.Remove(), d.InImages(func(*os.Root) error { return nil }),
		} {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("call %d gave %v, want an error with %q", i, err, want)
			}
		}
	}
	must(t, os.Chmod(string(d), 0o770))
	refused("must be private")
	must(t, os.Chmod(string(d), 0o700))

	moved := filepath.Join(project, "moved")
	must(t, errors.Join(os.Rename(string(d), moved), os.Symlink(moved, string(d))))
	refused("but a link")
	must(t, errors.Join(os.Remove(string(d)), os.Rename(moved, string(d))))

	if os.Chown(string(d), colleague, colleague) == nil {
		refused("belongs to user 61002")
		if _, err := Open(filepath.Dir(string(d)), "cluster", "node"); err == nil {
			t.Error("a colleague's folder was opened")
		}
	}
}

func TestPurgedEmptyFoldersAreMadeAgain(t *testing.T) {
	d := open(t)
	for _, name := range names(t, string(d)) {
		must(t, os.Remove(d.path(name)))
	}
	job := d.Job("uid")
	_, err := d.Jobs()
	must(t, errors.Join(err, job.WriteManifest(filled[Manifest]()), os.WriteFile(job.Output(), nil, 0o600), job.Remove()))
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
		err := retryStale(func() error {
			if stale--; stale >= 0 {
				return &fs.PathError{Err: syscall.ESTALE}
			}
			return nil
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

// An upgrade replaces the file of an agent that goes on running until it is restarted.
func TestRunningProgramIsInstalledAfterItsFileWasReplaced(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux can open the running program")
	}
	if shared := os.Getenv("SPOOL_TEST_SHARED"); shared != "" {
		must(t, errors.Join(os.Remove(os.Args[0]), os.WriteFile(os.Args[0], []byte("the next version"), 0o700)))
		_, err := Dir(shared).InstallBinary()
		must(t, err)
		return
	}
	d, program := open(t), filepath.Join(t.TempDir(), "program")
	self, err := os.ReadFile(os.Args[0])
	must(t, errors.Join(err, os.WriteFile(program, self, 0o700)))
	old := exec.Command(program, "-test.run=^"+t.Name()+"$")
	old.Env = append(os.Environ(), "SPOOL_TEST_SHARED="+string(d))
	if output, err := old.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	copied, err := os.ReadFile(filepath.Join(d.path(binFolder), names(t, d.path(binFolder))[1]))
	if err != nil || !bytes.Equal(copied, self) {
		t.Errorf("the copy has %d of %d bytes: %v", len(copied), len(self), err)
	}
}
