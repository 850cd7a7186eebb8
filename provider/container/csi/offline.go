//go:build linux

package csi

import "github.com/vkubelet/vkubelet/provider"

// CheckOffline returns the error that Mount would after a reboot with no API server. It only reads the state directory.
func CheckOffline(stateDir string, r Request) error {
	s, err := r.source()
	if err != nil {
		return err
	}
	last, err := newStore(provider.Host{StateDir: stateDir}, nil).lastPolicy(s)
	if err != nil {
		return err
	}
	return last.checkOffline(s)
}
