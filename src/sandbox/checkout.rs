//! Keeps a folder equal to a set of files from one run of the tests to the next, writing only what differs.

use std::collections::{HashMap, HashSet};
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::worker::Room;
use crate::codebase::Files;

/// Every file has this time. Guarded code cannot set times, so one that it has written to has another.
const MODIFIED_SECS: i64 = 1_000_000_000;

/// What was written, by path: the content, and the inode that holds it.
#[derive(Default)]
pub struct Checkout(HashMap<String, (Arc<[u8]>, u64)>);

impl Checkout {
    /// Removes whatever a child has left or changed. None may be running.
    pub fn clean(&mut self, room: &Room) -> std::io::Result<()> {
        let files = self.0.iter().map(|(path, (bytes, _))| (path.clone(), bytes.clone())).collect();
        self.keep_only(room, &files)
    }

    fn keep_only(&mut self, room: &Room, files: &Files) -> std::io::Result<()> {
        let folders = files.keys().flat_map(|path| path.match_indices('/').map(|(end, _)| &path[..end]));
        let mut intact = HashMap::new();
        self.prune(&room.folder, "", (files, &folders.collect()), &mut intact)?;
        self.0 = intact;
        Ok(())
    }

    /// Cleans the folder, and writes the files that it then lacks.
    pub fn update(&mut self, room: &Room, files: &Files) -> Result<()> {
        self.keep_only(room, files).context("cannot clean the workspace")?;
        for (path, bytes) in files {
            if !self.0.contains_key(path) {
                room.write(path, bytes)?;
                let file = File::open(room.folder.join(path))?;
                file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(MODIFIED_SECS as u64))?;
                self.0.insert(path.clone(), (bytes.clone(), file.metadata()?.ino()));
            }
        }
        Ok(())
    }

    /// Removes all that is not wanted as it is, without following links.
    fn prune(
        &mut self,
        folder: &Path,
        prefix: &str,
        wanted @ (files, folders): (&Files, &HashSet<&str>),
        intact: &mut HashMap<String, (Arc<[u8]>, u64)>,
    ) -> std::io::Result<()> {
        for entry in std::fs::read_dir(folder)? {
            let entry = entry?;
            let (path, metadata) = (format!("{prefix}{}", entry.file_name().display()), entry.metadata()?);
            let is_current = |(bytes, inode): &(Arc<[u8]>, u64)| {
                files.get(&path).is_some_and(|wanted| Arc::ptr_eq(wanted, bytes)) && is_untouched(&metadata, *inode)
            };
            match self.0.remove(&path).filter(is_current) {
                Some(written) => _ = intact.insert(path, written),
                None if !metadata.is_dir() => std::fs::remove_file(entry.path())?,
                None if folders.contains(&*path) => self.prune(&entry.path(), &format!("{path}/"), wanted, intact)?,
                None => std::fs::remove_dir_all(entry.path())?,
            }
        }
        Ok(())
    }
}

fn is_untouched(metadata: &Metadata, inode: u64) -> bool {
    metadata.is_file() && metadata.ino() == inode && metadata.mtime() == MODIFIED_SECS
}
