package userns

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// poolOwner is the user whose subordinate IDs the kubelet gives to pods.
	poolOwner = "kubelet"
	// getsubidsTimeout bounds a program that may ask a directory server.
	getsubidsTimeout = 30 * time.Second
)

// Resolve replaces the zero Pool with the host's, by the kubelet's convention.
func (p Pool) Resolve(ctx context.Context) (Pool, error) {
	if p.ranges != 0 {
		return p, nil
	}
	owner, err := user.Lookup(poolOwner)
	if _, unknown := errors.AsType[user.UnknownUserError](err); unknown || errors.Is(err, fs.ErrNotExist) {
		return defaultPool("/etc")
	} else if err != nil {
		return Pool{}, err
	}
	pool, err := subordinatePool(ctx, owner, "/etc")
	if err != nil {
		return Pool{}, fmt.Errorf("the subordinate IDs of the user %s: %w; correct them, or set VKUBELET_USER_NAMESPACE_ID_RANGE", poolOwner, err)
	}
	return pool, nil
}

// defaultPool begins where the kubelet's does, and ends before the process provider's users. It
// leaves out the subordinate IDs that useradd hands out, as their user could act as a pod's root.
func defaultPool(etc string) (Pool, error) {
	pool := Pool{first: Size, ranges: 1_900_000_000/Size - 1}
	uids, uidErr := readSubIDs(filepath.Join(etc, "subuid"), nil)
	gids, gidErr := readSubIDs(filepath.Join(etc, "subgid"), nil)
	for _, entry := range slices.Concat(uids, gids) {
		// Nor does newuidmap accept an entry that is not numbers.
		if ids, err := entry.span(); err == nil {
			pool.lent = append(pool.lent, ids)
		}
	}
	return pool, errors.Join(uidErr, gidErr)
}

// subIDs is one entry of subuid(5).
type subIDs struct{ first, count string }

func (s subIDs) span() (span, error) {
	first, firstErr := strconv.ParseUint(s.first, 10, 32)
	count, countErr := strconv.ParseUint(s.count, 10, 32)
	return span{first, count}, errors.Join(firstErr, countErr)
}

func subordinatePool(ctx context.Context, owner *user.User, etc string) (Pool, error) {
	var uids, gids []subIDs
	var uidErr, gidErr error
	program, missing := exec.LookPath("getsubids")
	if missing == nil {
		uids, uidErr = askSubIDs(ctx, program, owner.Username)
		gids, gidErr = askSubIDs(ctx, program, "-g", owner.Username)
	} else {
		uids, uidErr = readSubIDs(filepath.Join(etc, "subuid"), owner)
		gids, gidErr = readSubIDs(filepath.Join(etc, "subgid"), owner)
	}
	switch err := errors.Join(uidErr, gidErr); {
	case err != nil:
		return Pool{}, err
	case !slices.Equal(uids, gids):
		return Pool{}, errors.New("its subuids and subgids differ")
	case len(uids) == 0:
		return defaultPool(etc)
	case len(uids) > 1:
		return Pool{}, errors.New("it has more than one range")
	}
	ids, err := uids[0].span()
	if err != nil {
		return Pool{}, err
	}
	return newPool(ids.first, ids.count)
}

// askSubIDs reads lines such as "0: kubelet 65536 7208960". The program fails alike for a
// user with no entry and for a server that is down, so neither may pass for the default.
func askSubIDs(ctx context.Context, program string, args ...string) (entries []subIDs, err error) {
	ctx, cancel := context.WithTimeout(ctx, getsubidsTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env, cmd.WaitDelay = []string{}, time.Second
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("getsubids %s: %w", strings.Join(args, " "), err)
	}
	for line := range strings.Lines(string(out)) {
		fields := strings.Fields(line)
		if len(fields) != 4 {
			return nil, fmt.Errorf("getsubids printed %q", line)
		}
		entries = append(entries, subIDs{fields[2], fields[3]})
	}
	return entries, nil
}

// readSubIDs returns everybody's entries if owner is nil.
func readSubIDs(path string, owner *user.User) (entries []subIDs, err error) {
	text, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for line := range strings.Lines(string(text)) {
		if fields := strings.Split(strings.TrimSpace(line), ":"); len(fields) == 3 && (owner == nil || fields[0] == owner.Username || fields[0] == owner.Uid) {
			entries = append(entries, subIDs{fields[1], fields[2]})
		}
	}
	return entries, nil
}
