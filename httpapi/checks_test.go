package httpapi

import (
	"context"
	"testing"
	"testing/synctest"
)

func TestStuckCheckFailsAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan error)
		defer close(release)
		results := runChecks(t.Context(), []Check{
			{Name: "stuck", Run: func(context.Context) error { return <-release }},
			{Name: "fine", Run: func(context.Context) error { return nil }},
		})
		if results[0] == nil || results[1] != nil {
			t.Errorf("got %v, want only the first to fail", results)
		}
	})
}
