//! Times that were set on directories, which uploads into them would undo.

use std::path::Path;

use chrono::{DateTime, Utc};

use super::{OriginFiles, by_path};
use crate::attributes::Change;

impl OriginFiles {
    pub(super) fn keep_time_of_directory(&self, path: &Path, modified: DateTime<Utc>) {
        if by_path::names_in(&self.account.debts.lock(), path).next().is_some() {
            self.directory_times.lock().insert(path.into(), modified);
        }
    }

    pub(super) async fn restore_time_of_directory(&self, landed: &Path) {
        let directory = landed.parent().unwrap_or(landed);
        let Some(modified) = self.directory_times.lock().get(directory).copied() else {
            return;
        };
        let change = Change { modified: Some(modified), ..Change::default() };
        let _ = self.view.link.change(directory, &change).await;
        self.view.catalog.outdate(directory);
        let debts = self.account.debts.lock();
        if by_path::names_in(&debts, directory).all(|name| Some(name) == landed.file_name()) {
            self.directory_times.lock().remove(directory);
        }
    }
}
