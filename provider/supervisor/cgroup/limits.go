//go:build linux

package cgroup

import (
	"errors"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

func (c cgroupfs) quotaFile(group string) string {
	return c.file(group, c.pick("cpu.cfs_quota_us", "cpu.max"))
}

func (c cgroupfs) memoryFile(group string) string {
	return c.file(group, c.pick("memory.limit_in_bytes", "memory.max"))
}

func (c cgroupfs) swapFile(group string) string {
	return c.file(group, c.pick("memory.memsw.limit_in_bytes", "memory.swap.max"))
}

func (c cgroupfs) limits(group string) (limits, error) {
	l := limits{quota: unlimited}
	var errs [4]error
	if !c.place.NoCPU {
		l.shares, errs[0] = readNumber(c.file(group, c.pick("cpu.shares", "cpu.weight")))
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
		errs = append(errs, writeText(c.file(group, "pids.max"), spell(to.pids, "max")))
	}
	return errors.Join(errs...)
}

func spell(limit int64, none string) string {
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
	write := func() error { return writeText(c.quotaFile(group), spell(quota, c.pick("-1", "max"))) }
	err := write()
	// v1 refuses a quota below a child's, and counts a deleted child for a moment longer.
	for wait := time.Millisecond; errors.Is(err, unix.EINVAL) && wait < time.Second; wait *= 2 {
		time.Sleep(wait)
		err = write()
	}
	return err
}

func (c cgroupfs) setMemory(group string, from, to int64) error {
	files := []string{c.memoryFile(group)}
	// v1 limits memory and swap together, and never to less than memory alone.
	if !c.unified && c.swap {
		if files = append(files, c.swapFile(group)); to > from {
			files[0], files[1] = files[1], files[0]
		}
	}
	for _, file := range files {
		if err := writeText(file, spell(to, c.pick("-1", "max"))); err != nil {
			return err
		}
	}
	return nil
}
