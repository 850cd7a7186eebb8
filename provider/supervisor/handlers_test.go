package supervisor

import "testing"

func TestAnAddressThatTheHostHasLostIsProbedOnLoopback(t *testing.T) {
	// The first is reserved for documentation, so no host has it.
	for ip, want := range map[string]string{"203.0.113.9": "127.0.0.1", "0.0.0.0": "0.0.0.0"} {
		if got := localOrLoopback(ip); got != want {
			t.Errorf("%s is probed at %s, want %s", ip, got, want)
		}
	}
}
