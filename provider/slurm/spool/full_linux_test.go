package spool

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
)

func TestFinalReportIsWrittenToAFullFolder(t *testing.T) {
	// The mount is this thread's alone, and ends with it.
	runtime.LockOSThread()
	if err := syscall.Unshare(syscall.CLONE_NEWNS); err != nil {
		t.Skip("a small file system takes root: ", err)
	}
	must(t, syscall.Mount("", "/", "", syscall.MS_REC|syscall.MS_PRIVATE, ""))
	shared := t.TempDir()
	must(t, syscall.Mount("tmpfs", shared, "tmpfs", 0, "size=1m"))
	defer func() { must(t, syscall.Unmount(shared, 0)) }()
	d, err := Open(shared, "cluster", "node")
	must(t, err)
	job := d.Job("uid")
	must(t, errors.Join(job.WriteManifest(filled[Manifest]()), job.WriteReport(&Report{Revision: 1})))
	if err := os.WriteFile(filepath.Join(shared, "results"), make([]byte, 1<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatal("filling the folder: ", err)
	}

	long := strings.Repeat("x", reportRoom)
	must(t, job.WriteReport(&Report{Revision: 2, Final: true, Message: long[:12<<10], Events: []Event{{Message: long}}}))
	tooLong := job.WriteReport(&Report{Revision: 3, Message: long})
	if report, err := job.ReadReport(); err != nil || !report.Final || !errors.Is(tooLong, syscall.ENOSPC) {
		t.Errorf("got %.100v, %v, after %v", report, err, tooLong)
	}
}
