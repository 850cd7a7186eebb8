//go:build linux

package cgroup

import (
	"errors"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"
)

func (c cgroupfs) quotaFile(group string) string {
	return c.file(group, c.byVersion("cpu.cfs_quota_us", "cpu.max"))
}

func (c cgroupfs) memoryFile(group string) string {
	return c.file(group, c.byVersion("memory.limit_in_bytes", "memory.max"))
}

func (c cgroupfs) swapFile(group string) string {
	return c.file(group, c.byVersion("memory.memsw.limit_in_bytes", "memory.swap.max"))
}

func (c cgroupfs) limits(group string) (limits, error) {
	l := limits{quota: unlimited}
	var errs [4]error
	if !c.place.NoCPU {
		l.shares, errs[0] = readNumber(c.file(group, c.byVersion("cpu.shares", "cpu.weight")))
		l.quota, errs[1] = readNumber(c.quotaFile(group))
	}
	l.memory, errs[2] = readNumber(c.memoryFile(group))
	l.pids, errs[3] = readNumber(c.file(group, "pids.max"))
	if c.unified {
		l.shares = sharesOfWeight(l.shares)
	}
	return l, errors.Join(errs[:]...)
}

// change writes the settings that differ.
func (c cgroupfs) change(group string, from, to limits) error {
	var errs []error
	if from.shares != to.shares && (!c.unified || weightOf(from.shares) != weightOf(to.shares)) {
		errs = append(errs, c.setShares(group, to.shares))
	}
	if from.quota != to.quota && !c.place.NoCPU {
		errs = append(errs, c.setQuota(group, to.quota))
	}
	if from.memory != wholePages(to.memory) {
		errs = append(errs, c.setMemory(group, from.memory, to.memory))
	}
	if from.pids != to.pids {
		errs = append(errs, writeText(c.file(group, "pids.max"), formatLimit(to.pids, "max")))
	}
	return errors.Join(errs...)
}

func formatLimit(limit int64, none string) string {
	if limit == unlimited {
		return none
	}
	return strconv.FormatInt(limit, 10)
}

func (c cgroupfs) setShares(group string, shares int64) error {
	if c.place.NoCPU {
		return nil
	}
	if c.unified {
		return writeText(c.file(group, "cpu.weight"), strconv.FormatInt(weightOf(shares), 10))
	}
	return writeText(c.file(group, "cpu.shares"), strconv.FormatInt(shares, 10))
}

// setQuota relies on the kernel's default period being ours.
func (c cgroupfs) setQuota(group string, quota int64) error {
	// v1 refuses a quota below a child's, and counts a deleted child for a moment longer.
	isRefused := func(err error) bool { return errors.Is(err, unix.EINVAL) }
	return retry.OnError(wait.Backoff{Duration: time.Millisecond, Factor: 2, Steps: 11}, isRefused, func() error {
		return writeText(c.quotaFile(group), formatLimit(quota, c.byVersion("-1", "max")))
	})
}

func (c cgroupfs) setMemory(group string, from, to int64) error {
	files := []string{c.memoryFile(group)}
	// v1 limits memory and swap together, and never to less than memory alone.
	if !c.unified && c.swap {
		files = append(files, c.swapFile(group))
		if to > from {
			slices.Reverse(files)
		}
	}
	for _, file := range files {
		if err := writeText(file, formatLimit(to, c.byVersion("-1", "max"))); err != nil {
			return err
		}
	}
	return nil
}
